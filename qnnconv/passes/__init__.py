"""The stages between translating and compiling, a folder for each. `pipeline.STAGES` gives their order."""
