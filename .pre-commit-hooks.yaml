- id: gpuguard-check
  name: gpuguard check
  description: Judges GPU operator resources and Helm values by gpuguard's admission rules.
  entry: gpuguard check
  language: python
  types: [yaml]
  # A chart's templates are not YAML until Helm has rendered them.
  exclude: (^|/)templates/
