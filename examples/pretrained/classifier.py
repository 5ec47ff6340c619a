"""From an image classifier's name on Hugging Face to a .ms file that takes a picture's RGBA bytes.

pip install "opulate[torch]" transformers
python classifier.py microsoft/resnet-50 classifier.ms
opulate app classifier.ms -o entry -i photo.jpg
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

import opulate


def main(name, path):
    module = transformers.AutoModelForImageClassification.from_pretrained(name)
    settings = transformers.utils.cached_file(name, "preprocessor_config.json")
    settings = json.loads(Path(settings).read_text("utf-8"))
    side = getattr(module.config, "image_size", 224)
    model = opulate.convert(module, example_inputs=(torch.randn(1, 3, side, side),))
    mean, deviation = (255 * np.array(settings[key]) for key in ("image_mean", "image_std"))
    opulate.bake_preprocessing(model, mean=mean, scale=1 / deviation).save(path)


if __name__ == "__main__":
    main(*sys.argv[1:])
