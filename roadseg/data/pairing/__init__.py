"""Finding the images and labels of a data set, and pairing them."""
