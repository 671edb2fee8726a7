# Screens the swept variants, and spends trainings and seeds only on those that may be the best.
_target_: ssd_lightning.sweep.race.Race
margin: 0.01 # no seeds go to a variant that is unlikely to beat the leader by more than this
minutes: null # no further round of seeds starts after this long
params: null # swept values from a YAML file, such as {anchors.k: "1,3,6"}
