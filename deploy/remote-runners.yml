# Lets runners on other machines join, over TLS on port 6380. FUSEWRIGHT_RUNNERS is the name they know this one by:
#   FUSEWRIGHT_RUNNERS=hub.example.com docker compose -f docker-compose.yml -f deploy/remote-runners.yml up
services:
  secrets:
    environment:
      FUSEWRIGHT_RUNNERS: ${FUSEWRIGHT_RUNNERS:?the name or address by which other machines reach this one}:6380
  redis:
    ports: ["${FUSEWRIGHT_RUNNERS_BIND:-0.0.0.0}:6380:6380"]
    networks: [bus, published]

networks:
  published: {}
