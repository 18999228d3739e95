- id: ivalue-verify
  name: ivalue verify
  description: Check model files for dangerous pickles, model code and damage
  entry: ivalue verify
  language: python
  files: '(?i)\.(pt|pth|pt2|ptl|ckpt|bin|safetensors|pkl|pickle|joblib|jit|nemo|npy|npz|pth\.tar)(\.(gz|bz2|xz|zip))?$'
