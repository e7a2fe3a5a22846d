# For a BASE that has no toolkit. Name this file after compose.yaml.

services:
  worker:
    environment:
      FARM_TOOLKIT_ENV: /usr/local/Ascend/cann/set_env.sh
    volumes:
      - /usr/local/Ascend:/usr/local/Ascend:ro
