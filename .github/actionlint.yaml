self-hosted-runner:
  labels: [spyre]
