# The built-in models.
#   code      a subclass of trainables.nn.network.Network
#   version   part of every fit's id: raise it with any change to the model's numbers
#   role      chance, control (a baseline for the networks), network or user
#   settings  those of settings.py that the model has; `trained` adds the trainer's
#   defaults  overrides of the defaults in settings.py
#   cost      approximate time per epoch relative to mgf; it only orders the jobs
#   methods   its sentence in a report's methods, after `citation`, a key of report/references.yaml;
#             it may use the terms of report/setting_descriptions.py, such as {edges}
# The other keys are explained on brainmgf.config.models.Model, which has their defaults.

mgf:
  code: trainables.models.mgf:BrainMGF
  version: 2
  role: network
  trained: true
  fuses: true
  settings:
    [dropout, edges, density, features, identity_projection, conv, depth, hidden, activation, readout, fusion]
  methods: In {variants}, a graph network encoded each modality, and a small classifier read the embeddings.
  citation: Yap et al. 2025

braingnn:
  code: trainables.models.braingnn:BrainGNN
  version: 2
  role: network
  trained: true
  single: true
  settings: [dropout, edges, density, features, hidden, pool_ratio]
  defaults: {hidden: 32, dropout: 0.5, lr: 0.01, weight_decay: 0.005}
  cost: 2
  methods: In {variants}, BrainGNN applied two region-aware graph convolutions with top-k pooling.
  citation: Li et al. 2021

brainnetcnn:
  code: trainables.models.brainnetcnn:BrainNetCNN
  version: 2
  role: network
  trained: true
  single: true
  settings: [dropout, features, hidden]
  defaults: {dropout: 0.5, lr: 1e-4}
  large_cohort_defaults: &kan_et_al {mixup: 1.0, lr_schedule: cosine, stop_on: auc}
  cost: 5
  methods: In {variants}, BrainNetCNN applied edge-to-edge, edge-to-node and node-to-graph filters.
  citation: Kawahara et al. 2017

bnt:
  code: trainables.models.bnt:BrainNetworkTransformer
  version: 2
  role: network
  trained: true
  single: true
  settings: [dropout, features, depth, heads, clusters]
  defaults: {dropout: 0.1, depth: 2, lr: 1e-4}
  large_cohort_defaults: *kan_et_al
  cost: 15
  methods: In {variants}, a Brain Network Transformer attended over the nodes and pooled them in orthonormal clusters.
  citation: Kan et al. 2022

plus:
  code: trainables.models.plus:BrainMGFPlus
  version: 2
  earlier_code: {1: "trainables.models.plus_v1:BrainMGFPlus"}
  role: network
  trained: true
  fuses: true
  on_gpu: false
  whole_side: true
  uses_power: true
  takes_vectors: true
  settings: [dropout, density, depth, hidden, branches]
  defaults: {epochs: 30, hidden: 16, depth: 2, lr: 1e-3}
  methods: >-
    In {variants}, each modality had kernel ridge experts, linear and partly Gaussian, and graph
    networks where the partly Gaussian one led; experts and modalities were weighted by their
    out-of-fold predictions on the whole training set.
  citation: Wolpert 1992
  earlier_methods:
    1: >-
      In {variants}, each modality's experts were cross-fitted on the whole training set, and weighted
      by their out-of-fold predictions.

chance:
  code: trainables.models.controls:Chance
  version: 2
  role: chance
  <<: &closed_form {on_gpu: false, whole_side: true}
  takes_vectors: true
  blind_to_edges: true
  methods: In {variants}, every recording got the training set's {prior}.
  earlier_methods:
    1: >-
      In {variants}, every recording got the training recordings' {prior}.

linear:
  code: trainables.models.controls:Linear
  version: 2
  role: control
  <<: *closed_form
  takes_vectors: true
  methods: >-
    In {variants}, an L2-penalised {regression} was fitted to {edges} of the whole training set,
    with its penalty cross-validated there.
  citation: Pedregosa et al. 2011
  earlier_methods:
    1: >-
      In {variants}, an L2-penalised {regression} was fitted to {edges} of the training
      recordings, with its penalty cross-validated on the training set.

ridge:
  code: trainables.models.ridge:Ridge
  permutes: trainables.models.ridge:predict_labellings
  version: 1
  role: control
  <<: *closed_form
  cost: 0.2
  takes_vectors: true
  methods: >-
    In {variants}, ridge regression was fitted to the matrix logarithm of correlations shrunk by 0.3
    towards the identity (to the values, where matrices or features were given), with its penalty and any
    probabilities set by leaving out one participant of the training set at a time.
  citation: Hoerl and Kennard 1970

band_power:
  code: trainables.models.ridge:BandPower
  permutes: trainables.models.ridge:predict_band_power
  version: 1
  role: control
  <<: *closed_form
  cost: 0.2
  needs_eeg: true
  uses_power: true
  blind_to_edges: true
  methods: >-
    In {variants}, ridge regression was fitted to the logarithm of each channel's power in each band,
    with its penalty and any probabilities set by leaving out one participant of the training set at a time.
  citation: Hoerl and Kennard 1970

filter_bank:
  code: trainables.models.ridge:FilterBank
  permutes: trainables.models.ridge:predict_filter_bank
  version: 1
  role: control
  <<: *closed_form
  cost: 0.3
  needs_eeg: true
  uses_power: true
  methods: >-
    In {variants}, ridge regression was fitted to the matrix logarithm of each band's covariance,
    shrunk by 0.03 towards its mean variance, with its penalty and any probabilities set by leaving
    out one participant of the training set at a time.
  citation: Hoerl and Kennard 1970

tangent:
  code: trainables.models.controls:Tangent
  version: 2
  role: control
  <<: *closed_form
  cost: 5
  uses_tangent: true
  needs_series: true
  methods: >-
    In {variants}, an L2-penalised {regression} was fitted to edges in the tangent
    space at the training set's Riemannian mean, with its penalty cross-validated there.
  citation: Varoquaux et al. 2010
  earlier_methods:
    1: >-
      In {variants}, an L2-penalised {regression} was fitted to the training recordings' edges in the
      tangent space at the training set's Riemannian mean, with its penalty cross-validated there.

global_mean:
  code: trainables.models.controls:GlobalMean
  version: 2
  role: control
  <<: *closed_form
  blind_to_edges: true
  methods: >-
    In {variants}, an L2-penalised {regression} was fitted to one number per
    modality, its mean connectivity.
  earlier_methods:
    1: >-
      In {variants}, an L2-penalised {regression} was fitted to one number per modality, its mean
      connectivity.

# Any of scikit-learn's, named as in sklearn.svm:SVC. Its settings are its parameters.
estimator:
  version: 1
  role: control
  <<: *closed_form
  blind_to_edges: true
  takes_vectors: true
  cost: 3
  methods: >-
    In {variants}, scikit-learn's {estimator} was fitted to {edges} of the whole training set,
    centred and scaled, with any probabilities calibrated by five-fold cross-validation there.
  citation: Pedregosa et al. 2011

covariates:
  code: trainables.models.covariates:CovariatesAlone
  version: 1
  role: control
  <<: *closed_form
  cost: 0.2
  blind_to_edges: true
  sees_edges: false
  takes_vectors: true
  methods: >-
    In {variants}, an L2-penalised {regression} was fitted to the covariates
    alone, with its penalty cross-validated on the training set.

# The defaults for a user's model.
user:
  version: 1 # of the trainer and the adapter; a digest of the user's code joins it
  role: user
  trained: true
  settings: [edges, density, features]
  methods: In {variants}, our own network was trained in the same way as the others.
