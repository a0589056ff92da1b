"""Takes a PyTorch or Hugging Face model to a checked ONNX file.

`sources` turns what the user named into `ExportJob`s, through `hub`, `programs`, or `factories` and `modules`.
Each job is then traced (`tracing`), compared with PyTorch (`parity`) and given its metadata (`recording`).
"""
