# Ray's launcher on AWS: a small head, and up to eight spot GPU workers that exist only while needed.
# Replace each CHANGE-ME; docs/cluster.md has the commands that give the values.
cluster_name: brainmgf
auth_mode: token
max_workers: 8
upscaling_speed: 8.0
idle_timeout_minutes: 2
docker: {}

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a,us-west-2b,us-west-2c
  cache_stopped_nodes: false # terminate: a stopped node's disk is still billed

auth: {ssh_user: ubuntu}

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # it schedules and records, and trains nothing
    node_config: &node
      InstanceType: m6i.xlarge
      ImageId: ami-CHANGE-ME
      # Without a group of your own, the launcher opens SSH to the world.
      SecurityGroupIds: [sg-CHANGE-ME]
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 120, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1}
    node_config:
      <<: *node
      InstanceType: g5.xlarge
      InstanceMarketOptions: {MarketType: spot}

# Only the code, so that no data in the checkout is uploaded. Paths are relative to the checkout's root.
file_mounts:
  ~/brainmgf/pyproject.toml: pyproject.toml
  ~/brainmgf/constraints.txt: constraints.txt
  ~/brainmgf/README.md: README.md
  ~/brainmgf/LICENSE: LICENSE
  ~/brainmgf/install.sh: deploy/install.sh
  ~/brainmgf/platform: platform
  ~/brainmgf/trainables: trainables
  ~/brainmgf/search_spaces: search_spaces
rsync_exclude: ["**/__pycache__"]

# All are explicit, since Ray uses its default for a missing key.
initialization_commands: []
setup_commands: [bash ~/brainmgf/install.sh]
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
