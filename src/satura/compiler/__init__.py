"""What all the ways in share: `pipeline` turns a graph into a plan, `saved` writes and loads one, `arrays` converts
callers' arrays, and `predefined` holds users' ops."""
