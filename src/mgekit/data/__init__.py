"""Model inputs and outputs: specifications, generation, preprocessing and postprocessing."""
