# A farm whose workers scale from zero. docs/how-to/containers.md explains it, and makes the two secrets.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: farm
resources: [redis.yaml, web.yaml, workers.yaml]
images:
  # Where you have pushed the image of deploy/Dockerfile.
  - name: cann-farm
    newName: cann-farm
    newTag: latest
