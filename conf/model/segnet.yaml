# `paper` is set by experiment=paper, which swaps in the network of the paper's code.
_target_: ${oc.select:paper.network,roadseg.networks.segnet.SegNet}
skips: none
widths: ${oc.select:paper.widths,[16,24,48,64,64]}
scale: ${oc.select:paper.scale,auto}  # working pixels for each image pixel; auto goes by the roads' width
road_px: 14  # the width, in working pixels, that auto aims for
