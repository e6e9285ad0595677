_target_: roadseg.networks.logistic.Logistic
scale: 1
