# Age from resting fMRI and streamline counts of 161 participants. For the data, see docs/cohorts.md.
#   python -m platform.sweep examples/lifespan.yaml --cohort PATH/lifespan/cohort.csv
name: lifespan
data:
  cohort: data/lifespan/cohort.csv
  target: number
  outcomes: [age_group] # made from the age
  modalities: [fmri, dti]
variants: [brain_mgf, brain_mgf_plus, chance, ridge]
