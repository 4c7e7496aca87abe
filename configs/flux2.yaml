# FLUX.2: a picture of over 1024x1024 is scaled to that area. Then its centre is kept, in multiples
# of 16. References, the members ref0, ref1..., are treated alike.
version: 1
resize:
  type: Area
  height: 1024
  width: 1024
  upscale: false
  rounding: down
  crop: center
  filter: lanczos_exact
frames: {count: 1}
batch_size: 1
