"""From a model file and a scene to masks, without torch."""
