# Resting fMRI of 9 participants under placebo and psilocybin (Carhart-Harris et al. 2012).
# The data: github.com/decolab/pnas-neuromod; see docs/cohorts.md.
#   python -m platform.sweep examples/psilocybin.yaml --cohort PATH/psilocybin/cohort.csv
name: psilocybin
data:
  cohort: data/psilocybin/cohort.csv
  labels: [placebo, psilocybin]
variants: [fmri, brain_mgf_plus, chance, linear, tangent, global_mean]
reference: fmri
validation: {repeats: 3}
