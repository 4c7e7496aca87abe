# VAREdit: every pair covers the square template, with Lanczos, as float32 in [-1, 1].
version: 1
fields:
  source: src
  target: {member: tgt, fit: stretch}  # onto the source, whatever its aspect ratio
  prompt: txt
resize: {type: Template, family: infinity, size: 0.25M, aspect: 1.0}  # 512x512; 0.06M is 256x256
frames: {count: 1}
batch_size: 16
