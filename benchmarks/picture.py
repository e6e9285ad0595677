"""The README's figure, from a synthetic scene and the model of `make train`.

python benchmarks/picture.py RUN_DIR docs/scene.jpg
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import roadseg
from roadseg.data.synthetic import generate_scene
from roadseg.visualization import ROAD_COLOR, tint_pixels

if __name__ == "__main__":
    pixels, _ = generate_scene(103, 420, 480)
    road = roadseg.load_model(sys.argv[1]).predict(pixels) > 0.5
    figure = Figure((10, 3.3), layout="constrained")
    panels = {
        "A synthetic scene": pixels,
        "Predicted roads": tint_pixels(pixels, road, ROAD_COLOR),
        "Road graph": pixels // 2,
    }
    for axes, (title, image) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        axes.imshow(image)
        axes.set_title(title)
        axes.set_axis_off()
    for feature in roadseg.vectorize(road)["features"]:
        line = np.array(feature["geometry"]["coordinates"]).T - 0.5
        axes.plot(*line, "o-", color="gold", markevery=[0, -1], markerfacecolor="white", scalex=False, scaley=False)
    figure.savefig(sys.argv[2], dpi=100)
