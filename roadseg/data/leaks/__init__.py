"""The leak check, which finds the images that show the same location so that the split keeps them on one side."""
