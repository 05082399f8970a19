# Ray's launcher on GCP: a small head, and up to eight spot GPU workers that exist only while needed.
# Replace each CHANGE-ME; docs/cluster.md has the commands that give the values.
cluster_name: brainmgf
auth_mode: token
max_workers: 8
upscaling_speed: 8.0
idle_timeout_minutes: 2
docker: {}

provider:
  type: gcp
  region: us-central1
  availability_zone: us-central1-a
  project_id: CHANGE-ME
  cache_stopped_nodes: false # delete: a stopped node's disk is still billed

auth: {ssh_user: ubuntu}

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # it schedules and records, and trains nothing
    node_config: &node
      machineType: e2-standard-4
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 120
            diskType: zones/us-central1-a/diskTypes/pd-balanced # in availability_zone
            sourceImage: projects/deeplearning-platform-release/global/images/family/CHANGE-ME
      # A network of its own: the default one's firewall opens SSH to the world.
      networkInterfaces:
        - subnetwork: regions/us-central1/subnetworks/brainmgf
          accessConfigs: [{name: External NAT, type: ONE_TO_ONE_NAT}]
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1}
    node_config:
      <<: *node
      machineType: g2-standard-4 # with one L4
      scheduling:
        provisioningModel: SPOT
        instanceTerminationAction: DELETE
        onHostMaintenance: TERMINATE
        automaticRestart: false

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
