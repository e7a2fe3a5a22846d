# Redis, a worker and the web page on one host. docs/how-to/containers.md explains it.

x-service: &service
  # So the address in join.env is right inside the containers too, and the web page stays on loopback.
  network_mode: host
  restart: unless-stopped

x-farm: &farm
  <<: *service
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    args:
      BASE: ${BASE:?a CANN image}
  env_file: ${SITE:?the folder given to setup.sh}/etc/farm/join.env

services:
  redis:
    <<: *service
    image: redis:7
    # The image's own entry point would change to a user who cannot read the key.
    entrypoint: [sh, /etc/farm/start-redis, redis-server, /etc/farm/redis.conf]
    cap_drop: [ALL]
    cap_add: [DAC_OVERRIDE]
    volumes:
      - ${SITE}/etc/farm:/etc/farm:ro
      - redis:/data

  worker:
    <<: *farm
    command: [worker]
    environment:
      FARM_SOCS: ${SOCS:?the SOCs to compile for}
      FARM_STOP_WITHIN: 7440
    # With these, the worker can isolate its steps, but Docker guards the host less well against the worker.
    # security_opt: [seccomp=unconfined, apparmor=unconfined, systempaths=unconfined]
    # Lets running compiles finish.
    stop_grace_period: 2h5m
    volumes:
      - home:/var/lib/farm

  web:
    <<: *farm
    command: [web]

volumes:
  redis:
  home:
