"""The way out to a browser: a WebGPU plan goes in, and a folder with an ES module comes out."""
