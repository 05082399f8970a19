# The side of temporal lobe epilepsy in 33 participants, of whom only 9 have both MEG and fMRI.
# For the data, see docs/cohorts.md.
#   python -m platform.sweep examples/meg-epilepsy.yaml --cohort PATH/meg-epilepsy/cohort.csv
name: meg-epilepsy
data:
  cohort: data/meg-epilepsy/cohort.csv
  labels: [left, right]
  modalities: [fmri, meg]
  missing: keep
variants: [fmri, meg, brain_mgf, brain_mgf_plus, chance, ridge]
