# BUNDLE=./my-bundle docker compose -f docker-compose.yml -f docker-compose.bundle.yml up
services:
  elmserve:
    environment:
      ELMSERVE_BUNDLE: /bundle
    volumes:
      - type: bind
        source: ${BUNDLE:?set BUNDLE to your bundle's folder}
        target: /bundle
        read_only: true
