"""Fits LightFM to saved pairs and item features, saves its vectors, and prints the CPU seconds of each stage."""

import json
import sys
import time

import numpy as np
from lightfm import LightFM
from scipy.sparse import load_npz

request = json.loads(sys.argv[1])
pairs, features = load_npz(request["pairs"]).tocoo(), load_npz(request["features"])
model, done = LightFM(loss="warp", random_state=0, **request["settings"]), 0
for epochs in request["epochs"]:
    model.fit_partial(pairs, item_features=features, epochs=epochs - done)
    done, (biases, items) = epochs, model.get_item_representations(features)
    np.savez(f"{request['out']}-{epochs}.npz", users=model.user_embeddings, items=items, biases=biases)
    print(time.process_time())
