# Wan VACE: a clip of over 480x832 pixels is scaled to fit inside that. Then it is stretched to
# multiples of 16. For the 720p models, set 720 and 1280.
version: 1
fields:
  source: src
  target: tgt
  prompt: txt
  region: {member: mask, kind: mask, optional: true}  # region_mask is false where there is none
resize:
  type: Area
  height: 480
  width: 832
  upscale: false
  inside: true
  stored_unit: 8
  rounding: down
  stretch: true
  filter: lanczos_exact
frames: {count: 81, unit: 4}  # add `fps: 16` to bring other clips to the model's rate
batch_size: 1
