# The published networks on ABIDE I, beside logistic regression. On two cores it takes about an hour.
#   python -m platform.sweep examples/abide-baselines.yaml --cohort PATH/abide/cohort.csv
name: abide-baselines
data:
  cohort: data/abide/cohort.csv
  labels: [control, autism]
validation: {seed: 1}
variants: [linear, gcn, brainnetcnn, bnt]
reference: linear
