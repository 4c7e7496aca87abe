# Qwen-Image-Edit (2509 and later): each picture is stretched to about 1024x1024, in multiples of 32.
# Its vision-language encoder sees each source again at about 384x384. That view is `source_view`,
# and comes as the processor's pixel_values too. Further sources are the members ref0, ref1...
version: 1
fields:
  source: src
  target: tgt
  prompt: txt
  references: {member: "ref*", kind: reference, optional: true}
  source_view:
    member: src
    dtype: uint8
    resize: &view {type: Area, height: 384, width: 384, unit: 32, stretch: true, filter: lanczos_exact}
  reference_views: {member: "ref*", kind: reference, optional: true, dtype: uint8, resize: *view}
resize: {type: Area, height: 1024, width: 1024, unit: 32, stretch: true, filter: lanczos_exact}
patches: {fields: [source_view, reference_views], layout: qwen2_vl, max_pixels: 12845056}
frames: {count: 1}
batch_size: 1
