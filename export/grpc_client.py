"""Usage: python grpc_client.py IMAGE.jpg [localhost:8500]. Needs only tensorflow-serving-api."""

import sys
from pathlib import Path

import grpc
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

request = predict_pb2.PredictRequest()
request.model_spec.name = "tfedge"
request.inputs["image_bytes"].CopyFrom(tf.make_tensor_proto([Path(sys.argv[1]).read_bytes()]))

with grpc.insecure_channel(sys.argv[2] if len(sys.argv) > 2 else "localhost:8500") as channel:
    response = prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(
        request, timeout=30
    )

outputs = {name: tf.make_ndarray(tensor)[0] for name, tensor in response.outputs.items()}
print("tampered:", outputs["tampered"], "score:", outputs["tamper_score"])
print("boxes (ymin, xmin, ymax, xmax):", outputs["detection_boxes"][: outputs["num_detections"]])
if "generated" in outputs:
    print("generated:", outputs["generated"], "score:", outputs["generated_score"])
if "num_redactions" in outputs:
    print("redactions:", outputs["redaction_boxes"][: outputs["num_redactions"]])
