"""Files behind HTTP, S3, GCS, the Hub and other fsspec protocols."""
