"""Trains a detector with `model.fit`. Copy this file and adapt it.

    python train.py records/ --preset tiny --out runs/tiny

It takes the options of `tfedge train` (see --help), and repeating a command resumes it.
"""

import sys

import tfedge  # Before Keras and TensorFlow, since it selects their CPU kernels.


def fit(config: tfedge.TrainConfig, verbose: int) -> object:
    with tfedge.Run(config) as run:  # Opens the data, and locks the --out directory.
        with run.scope():  # The distribution strategy, and the precision.
            model = run.build()  # Or tfedge.build(tfedge.preset("paper", depth=18)).
            # The model defines its losses. `compile` accepts any Keras optimizer, and
            # metrics={"score": [keras.metrics.AUC()], "mask": [...]}.
            model.compile(run.optimizer(model), jit_compile=run.jit_compile)
            first_epoch = run.restore(model)

        batches = run.dataset(model)  # Or tfedge.dataset("records"), with no steps.
        callbacks = run.callbacks(model, batches)  # Validation, checkpoints and logs.

        model.fit(
            batches,
            initial_epoch=first_epoch,
            epochs=config.epochs,
            steps_per_epoch=run.steps_per_epoch,
            shuffle=False,
            callbacks=callbacks,
            verbose=verbose,
        )

        return run.save(model)  # The best epoch's model.keras, calibrated.


if __name__ == "__main__":
    sys.exit(tfedge.train_command(fit))
