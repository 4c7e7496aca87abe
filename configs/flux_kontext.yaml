# FLUX.1 Kontext: each picture is stretched to the nearest of the model's preferred sizes.
version: 1
resize:
  type: Template
  family: [
    [1568, 672], [1504, 688], [1456, 720], [1392, 752], [1328, 800], [1248, 832],
    [1184, 880], [1104, 944], [1024, 1024], [944, 1104], [880, 1184],
    [832, 1248], [800, 1328], [752, 1392], [720, 1456], [688, 1504], [672, 1568],
  ]
  nearest: w/h
  stored_unit: 16
  stretch: true
  filter: lanczos_exact
frames: {count: 1}
batch_size: 1
