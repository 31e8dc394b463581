name: elmserve

services:
  elmserve:
    build:
      context: .
      target: cpu
    ports:
      - 127.0.0.1:8000:8000
    environment:
      ELMSERVE_STORE: redis://redis:6379/0
      # Safe only while the port is published on loopback. Set a key before you widen it.
      ELMSERVE_ALLOW_NO_KEY: "true"
      ELMSERVE_API_KEY: ${ELMSERVE_API_KEY:-}
      ELMSERVE_PREDICT_KEY: ${ELMSERVE_PREDICT_KEY:-}
    volumes:
      # Filled from the image once, so a rebuild keeps the bundle that Redis's state belongs to.
      - home:/var/lib/elmserve
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    stop_grace_period: 60s
    restart: unless-stopped
    depends_on:
      redis:
        condition: service_healthy

  redis:
    image: redis:7.4-alpine
    command: redis-server --appendonly yes --appendfsync always --maxmemory-policy noeviction
    volumes:
      - redis:/data
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 2s
      retries: 60
    restart: unless-stopped

volumes:
  home:
  redis:
