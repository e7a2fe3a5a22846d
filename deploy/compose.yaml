# Redis, a worker and the web page on one host. Untried: no container engine has run this file.
# setup.sh checks the host's own redis-server, so install that package first.
#
#   export SITE=$HOME/farm-site SOCS=ascend910b
#   deploy/setup.sh redis --root "$SITE" --address THIS_HOSTS_IP
#   docker compose -f deploy/compose.yaml up --detach
#
# Further hosts need only a copy of $SITE/etc/farm/join.env, and `up --detach worker`.

x-service: &service
  # So the address in join.env is right inside the containers too, and the web page stays on loopback.
  network_mode: host
  restart: unless-stopped

x-farm: &farm
  <<: *service
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  env_file: ${SITE:?the folder given to setup.sh}/etc/farm/join.env
  # Reaps the orphans of killed compilers.
  init: true

services:
  redis:
    <<: *service
    image: redis:7
    command: [redis-server, /etc/farm/redis.conf]
    volumes:
      - ./redis.conf:/etc/farm/redis.conf:ro
      - ${SITE}/etc/farm/redis.acl:/etc/farm/redis.acl:ro
      - ${SITE}/etc/farm/redis-host.conf:/etc/farm/redis-host.conf:ro
      - redis:/data

  worker:
    <<: *farm
    command: [worker]
    environment:
      FARM_SOCS: ${SOCS:?the SOCs to compile for}
      FARM_TOOLKIT_ENV: /usr/local/Ascend/cann/set_env.sh
    # With these, the worker can isolate its steps, but Docker guards the host less well against the worker.
    # security_opt: [seccomp=unconfined, apparmor=unconfined, systempaths=unconfined]
    # Lets running compiles finish.
    stop_grace_period: 2h5m
    volumes:
      - /usr/local/Ascend:/usr/local/Ascend:ro
      - worker:/var/lib/farm

  web:
    <<: *farm
    command: [web]

volumes:
  redis:
  worker:
