# What the studies share. Each takes a data set, a folder for its results, and further settings for every training.
set -euo pipefail
root=${1:?name the data set} out=${2:?name a folder for the results} more=("${@:3}")

# The default recipe, reduced to what two cores allow: 1,754 images of trainval train, and 1,503 validate.
voc_labels=(data.root="$root" data.train=trainval data.holdout=0.3 data.fraction=0.5)
short=(data.size=224 trainer.max_epochs=6 trainer.check_val_every_n_epoch=6)
voc=("${voc_labels[@]}" "${short[@]}")
# A data set of a few hundred images gets more epochs.
small_set=(data.size=224 trainer.max_epochs=20 trainer.check_val_every_n_epoch=20)

# train NAME [KEY=VALUE ...] sweeps with three seeds into OUT/NAME, or resumes there.
train() {
  ssd train -m "${@:2}" seed=0,1,2 logger=csv hydra.launcher.workers=2 out="$out/$1" "${more[@]}"
}

# joint NAME [KEY=VALUE ...] trains all the variants on one MobileNetV3 that trains too, with one seed.
joint() {
  ssd train -m "${voc[@]}" backbone=mobile optimizer=mobile augment=zoom joint=true "${@:2}" \
    logger=csv out="$out/$1" "${more[@]}"
}
