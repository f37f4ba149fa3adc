# tfedge export export/models/tfedge
# docker compose -f export/compose.yaml up cpu
x-server: &server
  platform: linux/amd64  # There are no images for ARM.
  # The server has no authentication, so it listens on this machine only.
  ports:
    - "127.0.0.1:${GRPC_PORT:-8500}:8500"
    - "127.0.0.1:${REST_PORT:-8501}:8501"
  volumes:
    - "${MODELS:-./models/tfedge}:/models/tfedge:ro"
    - ./models.config:/config/models.config:ro
  # Without AVX-512, oneDNN's convolutions can be hundreds of times slower than TensorFlow's own.
  entrypoint:
    - sh
    - -c
    - grep -q avx512f /proc/cpuinfo || export TF_ENABLE_ONEDNN_OPTS=0; exec tf_serving_entrypoint.sh "$$@"
    - server
  # Batching is off: it fails `pixels` requests of different sizes, and padding changes scores.
  # The server's own limit on a REST request, 30 s, would override a client's longer timeout.
  command: [--model_config_file=/config/models.config, --rest_api_timeout_in_ms=3600000]
  restart: unless-stopped

services:
  cpu:
    <<: *server
    image: tensorflow/serving:2.21.0

  gpu:
    <<: *server
    profiles: [gpu]
    image: tensorflow/serving:2.21.0-gpu
    environment:
      # TensorFloat-32 keeps 10 bits of each product, and the calibration was made with 23.
      NVIDIA_TF32_OVERRIDE: "0"
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]
