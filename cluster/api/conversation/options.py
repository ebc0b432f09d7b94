from affix.cluster.api.service import Service


def check_model(service: Service, model: str | None) -> None:
    service.check_model(model)
