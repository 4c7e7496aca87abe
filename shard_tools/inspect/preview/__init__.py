"""Pictures of batches: `cards` takes them apart, and `sheet` and `page` lay them out."""
