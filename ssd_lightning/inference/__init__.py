"""Using a trained detector: on images and video, in torch or as ONNX."""
