"""How an object of a request is checked against its fields, and the small types that the APIs share."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, NoReturn, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from mlxglm.api.request import Json
from mlxglm.errors import RequestError

MAX_CHOICES = 16  # of one prompt
MAX_SEQUENCES = 128  # of one request: the choices of all its prompts
MAX_TOP_LOGPROBS = 20

NO_LIMIT = -1


def _check_limit(tokens: int) -> int:
    if tokens <= 0 and tokens != NO_LIMIT:
        raise RequestError(f"must be above 0, or {NO_LIMIT} for no limit.")
    return tokens


TokenLimit = Annotated[int, AfterValidator(_check_limit)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class Fields(BaseModel):
    """Types are never coerced, but 12.0 is an integer. Null means unset, and unknown fields are ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True)

    @classmethod
    def read(cls, value: Any, where: str = "") -> Self:
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            problem = error.errors(include_url=False, include_input=False)[0]
            path = (step for step in problem["loc"] if step != "[key]")
            steps = (f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in path)
            param = (where + "".join(steps)).removeprefix(".")
            if isinstance(cause := problem.get("ctx", {}).get("error"), RequestError):
                param = f"{param}.{cause.param or ''}".strip(".")
                raise RequestError(f"{param} {cause}", param, cause.code) from None
            message = "Input should be an object" if problem["type"] == "model_type" else problem["msg"]
            raise RequestError(f"{param}: {message}.", param) from None

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {name: with_integers(item) for name, item in value.items() if item is not None}


def unsupported(name: str) -> RequestError:
    """For a validator to raise: `Fields.read` puts the name in front."""
    return RequestError("is not supported by this server. Leave it out.", name, "unsupported_parameter")


def _refuse(value: Any) -> NoReturn:
    raise unsupported("")


Unsupported = Annotated[Any, AfterValidator(_refuse)]


def or_text(as_item: Callable[[str], Any] = str) -> BeforeValidator:
    """For a list, in whose place a string stands for one item."""
    return BeforeValidator(lambda value: [as_item(value)] if isinstance(value, str) else value)


class TextPart(Fields):
    text: str


class Format(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json | None = Field(default=None, alias="schema")

    def enforced_schema(self, param: str) -> Json | None:
        if self.type != "json_schema":  # llama.cpp takes a schema with json_object too.
            return self.json_schema or {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise RequestError(f"{param} has the type json_schema, but no schema. Add one.", param)
        return self.json_schema


def flattened(value: Any) -> Any:
    """Lifts the fields that chat completions nest under an object's type, so that it has Responses' form."""
    if isinstance(value, dict) and isinstance(nested := value.get(str(value.get("type"))), dict):
        return {**nested, "type": value["type"]}
    return value


def with_integers(value: Any, depth: int = 2) -> Any:
    """Turns 12.0 into 12, also in lists of prompts. Objects stay as they are, since the model reads schemas."""
    if isinstance(value, list) and depth:
        return [with_integers(item, depth - 1) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value
