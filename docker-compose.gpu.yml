# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build
services:
  elmserve:
    build:
      target: gpu
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
