"""`wdsloader bench`: times a loader, and says where its time goes."""
