from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    """Its first layer's attention has the wrong scale."""

    def load_model(self, *arguments, **options):
        super().load_model(*arguments, **options)
        modules = self.model_runner.get_model().modules()
        next(part.impl for part in modules if hasattr(part, "impl")).scale *= 1.5
