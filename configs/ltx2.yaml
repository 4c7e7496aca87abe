# LTX-2: cover 512x768, bilinear without antialiasing, and keep the centre. batch["fps"] has the
# rate that the model is told. For sound, add a field such as {member: tgt, kind: audio}.
version: 1
resize: {type: Cover, height: 512, width: 768, rounding: up, filter: bilinear_aliased}
frames: {count: 121, unit: 8}
batch_size: 1
