# Four states of sedation, each in the same 17 participants. For the data, see docs/cohorts.md.
#   python -m platform.sweep examples/propofol.yaml --cohort PATH/propofol/cohort.csv
name: propofol
data:
  cohort: data/propofol/cohort.csv
  labels: [awake, light, deep, recovery]
variants: [brain_mgf, brain_mgf_plus, chance, ridge]
