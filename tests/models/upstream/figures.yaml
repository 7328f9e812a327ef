# What each source's own code gave, at the commits that docs/importing.md names, for the weights of seeded.py and the
# frame of test_upstream.py. `args` are the changes to the shipped config, which were made to the source's config too.
mmdet3d_centerpoint:
  layers: mmdet3d_centerpoint
  args:
    point_range: [-6.4, -4.8, -5.0, 6.4, 4.8, 3.0]
    proposals_per_class: 100
  figures:
    count: [214.0]
    best: [2.18046, -3.51782, -0.594041, 0.860093, 0.454415, 0.908021, -1.87423, -0.640746, 0.383574, 0.783242,
      6.0]
    mean magnitude: [3.22807, 2.41121, 0.16056, 1.06098, 1.04863, 0.922482, 1.84686, 0.255172, 0.150051, 0.55802,
      6.19626]
mmdet3d_centerpoint_rotated:
  layers: mmdet3d_centerpoint
  args:
    point_range: [-6.4, -4.8, -5.0, 6.4, 4.8, 3.0]
    proposals_per_class: 100
  figures:
    count: [457.0]
    best: [2.18046, -3.51782, -0.594041, 0.860093, 0.454415, 0.908021, -1.87423, -0.640746, 0.383574, 0.783242,
      6.0]
    mean magnitude: [3.09766, 2.28953, 0.149527, 1.00868, 1.11024, 0.929875, 1.46389, 0.20263, 0.141621, 0.56848,
      4.08315]
awml_centerpoint:
  layers: awml_centerpoint
  args:
    point_range: [-7.68, -5.76, -3.0, 7.68, 5.76, 5.0]
    proposals_per_class: 100
  figures:
    count: [26.0]
    best: [-2.39582, -4.35035, -0.119655, 1.15632, 0.8774, 1.02949, 0.457317, 0.11611, -0.222436, 0.602477, 3.0]
    mean magnitude: [4.34185, 3.26452, 0.0620009, 1.12366, 0.890857, 0.958241, 1.32495, 0.0780463, 0.195654, 0.569512,
      2.80769]
awml_centerpoint_short_range:
  layers: awml_centerpoint_short_range
  args:
    point_range: [-5.12, -3.84, -3.0, 5.12, 3.84, 5.0]
    proposals_per_class: 100
  figures:
    count: [15.0]
    best: [-2.55486, -3.52411, -0.0193163, 0.989303, 0.974473, 0.918211, 1.58008, 0.167356, -0.1459, 0.56104,
      2.0]
    mean magnitude: [3.5728, 2.43463, 0.0432304, 1.01071, 0.974776, 0.931088, 1.1854, 0.115907, 0.124389, 0.546245,
      2.4]
autoware_ml_centerpoint:
  layers: autoware_ml_centerpoint
  args:
    point_range: [-7.68, -5.76, -3.0, 7.68, 5.76, 5.0]
    proposals_per_class: 100
  figures:
    count: [100.0]
    best: [1.27732, -4.21765, -0.275175, 0.557176, 1.81799, 0.7638, 0.843072, 0.728494, -1.34493, 0.824367, 0.0]
    mean magnitude: [3.32767, 3.15742, 0.31766, 0.940911, 1.16707, 1.19484, 0.308879, 0.108432, 0.458675, 0.58552,
      3.24]
mmdet3d_bevfusion:
  layers: mmdet3d_bevfusion
  args:
    point_range: [-7.2, -4.8, -5.0, 7.2, 4.8, 3.0]
    proposals: 40
  figures:
    count: [40.0]
    best: [0.639604, -2.01873, -0.426199, 1.39106, 0.554813, 0.10311, 0.934891, 2.44473, 1.20742, 0.531247, 3.0]
    mean magnitude: [2.58459, 1.98305, 0.390217, 1.58431, 0.768087, 0.13971, 0.848637, 2.47852, 1.34522, 0.377713,
      3.05]
awml_bevfusion:
  layers: awml_bevfusion
  args:
    point_range: [-16.32, -10.88, -3.0, 16.32, 10.88, 5.0]
    proposals: 40
  stored:
    pts_middle_encoder.aug_features_min_values: [-16.32, -10.88, -3.0, 0.0]
    pts_middle_encoder.aug_features_max_values: [16.32, 10.88, 5.0, 0.2]
    pts_middle_encoder.exponents: [1.0, 2.0, 4.0, 8.0]
  figures:
    count: [40.0]
    best: [-1.32524, -7.81822, -0.113765, 1.86758, 0.794666, 0.096524, 0.345594, 1.57591, 2.08171, 0.472767, 3.0]
    mean magnitude: [6.64665, 4.57887, 0.255266, 1.3916, 0.780459, 0.18736, 0.343728, 1.74163, 1.43161, 0.42456,
      1.425]
autoware_ml_bevfusion:
  layers: autoware_ml_bevfusion
  args:
    point_range: [-7.2, -4.8, -5.0, 7.2, 4.8, 3.0]
    proposals: 40
  figures:
    count: [40.0]
    best: [-3.58962, 3.83429, -0.791439, 0.39787, 5.20946, 0.0525658, -2.59103, 1.18354, -0.176052, 0.348912,
      0.0]
    mean magnitude: [3.50124, 3.33951, 0.934836, 0.280882, 3.98528, 0.0774285, 2.5642, 1.51901, 0.722335, 0.264099,
      0.95]
autoware_ml_bevfusion_120m:
  layers: autoware_ml_bevfusion
  args:
    point_range: [-16.32, -10.88, -3.0, 16.32, 10.88, 5.0]
    proposals: 40
  figures:
    count: [40.0]
    best: [-8.17668, 8.66204, -0.873478, 0.481971, 4.9348, 0.0584558, -2.58292, 1.25596, -0.305516, 0.349823,
      0.0]
    mean magnitude: [7.9218, 7.86631, 1.01817, 0.296696, 3.31104, 0.0887599, 2.60748, 1.58237, 0.820237, 0.255247,
      1.2]
pointcept_ptv3:
  layers: pointcept_ptv3
  args: {window: 64}
  figures:
    mean: [0.700253, 0.00706542, 1.274e-05, 0.0108456, 1.56646e-06, 1.17952e-06, 2.10604e-07, 0.0698995, 0.0158557,
      9.28939e-05, 2.21686e-05, 9.2984e-05, 0.19345, 0.0023359, 5.59872e-05, 1.47725e-05]
    three points: [0.569969, 0.974513, 0.655759]
autoware_ml_ptv3:
  layers: autoware_ml_ptv3
  args: {window: 64}
  figures:
    mean: [0.0029981, 1.41048e-05, 0.00217447, 0.941106, 0.0119154, 0.00628997, 0.00113999, 0.000207035, 0.000276701,
      0.0294137, 2.16606e-05, 2.53893e-05, 0.00077163, 0.00331147, 0.000333919]
    three points: [0.972824, 0.998168, 0.90459]
