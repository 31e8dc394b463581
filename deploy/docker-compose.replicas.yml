# docker compose -f docker-compose.yml -f deploy/docker-compose.replicas.yml up
services:
  elmserve:
    ports: !reset []
    deploy:
      replicas: ${REPLICAS:-2}
    environment:
      # The replicas share this machine's cores.
      ELMSERVE_THREADS: ${THREADS:-1}
    depends_on:
      fill-home:
        condition: service_completed_successfully

  # Docker fills a new volume from the first container that mounts it, and replicas would race.
  fill-home:
    build:
      context: .
      target: cpu
    entrypoint: ["true"]
    volumes:
      - home:/var/lib/elmserve

  proxy:
    image: nginxinc/nginx-unprivileged:1.28-alpine
    ports:
      - 127.0.0.1:8000:8080
    volumes:
      - ./deploy/nginx.conf:/etc/nginx/nginx.conf:ro
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    restart: unless-stopped
    depends_on:
      elmserve:
        condition: service_healthy
