root: null  # a directory or a zip; without one, synthetic scenes
test_root: null  # a separate labeled set, on which the exported model is scored once
images: null  # with labels: patterns below root, for layouts that the pairing rule misses
labels: null
bands: null  # three bands, counted from 1
pixel_size: null  # meters per pixel, where the files do not say
road_value: null  # the values, palette indices, colors or class names that are road
ignore_value: null  # the same, for unlabeled pixels
aoi: null  # a vector file of the labeled polygons, or `all`; by default, inferred from the vector labels
layer: null  # the layer of a vector file that holds the roads
where: null  # an SQL condition that selects the road features
road_width_m: null  # of lines; by default, from their OpenStreetMap attributes, or else 4
label_threshold: 191  # of 255, for soft labels
val_fraction: null  # 0.2, unless the set has its own validation directory
fold: null  # 0 to 4
split_seed: 0
leaky_split: false  # the paper's split, after rotating: its scores flatter
