"""Train an agent that is written on LangGraph."""

from directory import TURNS, grade, lookup_for, recipe_for
from langchain_openai import ChatOpenAI
from langgraph.errors import GraphRecursionError
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from apprentice.server import over_http


def build_graph(model, tools):
    """The agent, which knows nothing of training."""
    bound = model.bind_tools(tools)
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [bound.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode(tools))
    graph.add_edge(START, "model")
    graph.add_conditional_edges("model", tools_condition)
    graph.add_edge("tools", "model")
    return graph.compile()


@over_http
def agent(endpoint, task):
    model = ChatOpenAI(model=endpoint.model, base_url=endpoint.base_url, api_key=endpoint.api_key)
    graph = build_graph(model, [lookup_for(endpoint, task)])
    try:
        state = graph.invoke({"messages": [task["question"]]}, {"recursion_limit": 2 * TURNS})
    except GraphRecursionError:  # costs what it does in quickstart
        return grade(endpoint, task, None)
    return grade(endpoint, task, state["messages"][-1].text)


recipe = recipe_for(agent)
