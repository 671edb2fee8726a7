# Screens the swept variants, and spends trainings and seeds only on those that may be the best.
defaults:
  - grid
  - _self_

_target_: ssd_lightning.sweep.race.Race
margin: 0.01 # no seeds go to a variant that is unlikely to beat the leader by more than this
minutes: null # no further round of seeds starts after this long
