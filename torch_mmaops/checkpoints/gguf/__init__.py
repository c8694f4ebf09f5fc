"""llama.cpp's GGUF: `container` reads the files, and `blocks` their quantized tensors."""
