"""Source formats in, ONNX out, and the passes between. Importing this loads none of them."""
